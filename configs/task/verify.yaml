name: verify
summary: only verify
