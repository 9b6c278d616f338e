"""Commands around training: pack, check_data, export and predict."""
