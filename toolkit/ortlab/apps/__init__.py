"""What the Workbench and the Playground do, with no widget in it."""
