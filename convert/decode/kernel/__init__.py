"""Our own decoder for baseline JPEGs, in C. It gives the bytes of libjpeg-turbo and OpenCV."""
