"""Reading and writing Hugging Face folders and adapters."""
