"""plainrl: each module is one algorithm, and imports no other."""
