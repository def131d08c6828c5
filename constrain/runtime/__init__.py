"""Our own forward pass, whose logits depend on the token ids alone. Importing this does not import torch."""
