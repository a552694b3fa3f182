"""Models, tokenizers and adapters in transformers' and PEFT's formats."""
