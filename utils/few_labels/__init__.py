"""Makes few labels go far, on frozen features: picks the images to label, fits a head, and spreads the labels."""
