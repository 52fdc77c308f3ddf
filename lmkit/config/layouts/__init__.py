"""Config files of other trainers: Hugging Face's `TrainingArguments`, and the layouts that are built around them."""
