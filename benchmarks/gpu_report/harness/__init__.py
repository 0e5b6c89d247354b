"""Running the report's cases, each in processes of its own."""
