"""The log lines that show why a run failed, by the part of llama.cpp that prints them."""
