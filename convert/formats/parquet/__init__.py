"""Parquet, as Hugging Face's `datasets` loads it. pyarrow is imported only where it is used."""
