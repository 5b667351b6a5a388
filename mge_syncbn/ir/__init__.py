"""The typed intermediate representation, and the interpreter that defines what it means."""
