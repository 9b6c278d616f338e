"""Writing tar shards, of whole images or of the tiles of large scenes."""
