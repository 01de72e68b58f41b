"""The block, and the typed values that it is built from: `Family`, `Precision`, `KVCache` and `Impl`."""
