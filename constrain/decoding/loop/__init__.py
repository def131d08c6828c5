"""The decode loop: asking for logits, masking, sampling and scoring options."""
