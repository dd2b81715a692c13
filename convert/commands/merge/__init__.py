"""`convert merge`: several datasets as one, without decoding."""
