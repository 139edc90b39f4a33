"""Pictures that need no kernel: graphs as SVG, and curves as matplotlib figures."""
