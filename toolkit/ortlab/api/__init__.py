"""The public faces. Each checks its arguments and hands over to the layers below."""
