"""The joined table of checks, the judge, and the two that call it: the recorder and the audit."""
