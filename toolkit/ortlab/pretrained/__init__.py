"""Models in the layout of the Hugging Face Hub: finding, converting, reading and writing them."""
