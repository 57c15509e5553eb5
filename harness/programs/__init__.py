"""How to drive each llama.cpp program."""
