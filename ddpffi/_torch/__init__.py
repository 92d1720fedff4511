"""What connects ddpffi to torch's Python side."""
