"""The table: `explore`, verdicts, and the data of a case."""
