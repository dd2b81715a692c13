"""What is known of each type of image file. These modules take its bytes, and know no policy."""
