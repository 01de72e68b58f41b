def qkv(x, weight, bias):
    raise RuntimeError("not written yet")
