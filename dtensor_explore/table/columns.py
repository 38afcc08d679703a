"""The columns of `explore`'s table, in order."""

COLUMNS = (
    *("op", "sample_id", "shapes", "args", "source", "output", "rule", "valid", "refuted_by"),
    *("claimed", "path", "target", "result", "dispatch", "strides", "verdict", "reason", "case"),
    *("mesh", "site", "collectives", "comm_bytes", "gradients", "inferred", "made_by"),
)
