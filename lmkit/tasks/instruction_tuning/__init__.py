"""The task `instruction_tuning`: teaching a causal model to answer, from conversations."""
