import torch


# --- attention
def paged_attention(q, k, v, pages, causal, scale, *, start, length, kv_scales=None):
    """k and v are (pages, page_size, kv_heads, head_dim) pools that already have the new tokens.

    Row b's valid keys run from start[b], or 0 if that is None, up to length[b]. Other slots and entries of the table
    may hold anything. The last query sits at the last valid key. kv_scales is given for an FP8 cache.
    """
    (seq, heads), (k_scale, v_scale) = q.shape[1:3], kv_scales or (1, 1)
    key = torch.arange(pages.shape[1] * k.shape[1], device=q.device)
    valid = (key >= (0 if start is None else start[:, None])) & (key < length[:, None])

    def gathered(pool, factor):  # a first gain: read the pages where they lie
        rows = pool.float()[pages.clamp(0, len(pool) - 1)].flatten(1, 2) * factor
        rows = rows.where(valid[:, :, None, None], 0)  # a probability of zero does not cancel a NaN
        return rows.repeat_interleave(heads // pool.shape[2], 2).transpose(1, 2)

    position = (length[:, None] - seq).clamp_min(0) + torch.arange(seq, device=q.device)
    visible = valid[:, None] & ((key <= position[:, :, None]) | (not causal))
    scores = q.float().transpose(1, 2) @ gathered(k, k_scale).transpose(2, 3) * scale
    shares = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1).where(visible[:, None], 0)
    return (shares @ gathered(v, v_scale)).transpose(1, 2).to(q.dtype)
