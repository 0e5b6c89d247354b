"""LoRA's variants: dropout and DoRA."""
