"""Convolutional networks on the runtime's fastest x86 kernels, which keep channels in blocks.

Those kernels are made for inference, but each gradient of a convolution is a convolution too. The builder's
graph stays in the usual layout, so that rules and analyses need not know. It is rewritten on its way out.
"""
