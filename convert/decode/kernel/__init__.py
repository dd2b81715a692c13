"""Our own decoder for JPEGs, in C. It gives the bytes of libjpeg-turbo and OpenCV."""
