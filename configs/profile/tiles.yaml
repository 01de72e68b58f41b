name: tiles
summary: which SM ran which tile of fused's single launch, and when
