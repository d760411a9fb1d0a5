"""The operators that exports use. Those of qmoe are model-local functions of standard operators."""
