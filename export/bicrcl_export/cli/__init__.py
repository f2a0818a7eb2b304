"""The commands. They parse and print; the library computes and raises."""
