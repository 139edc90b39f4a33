"""One run over several processes, which `torchrun` starts."""
