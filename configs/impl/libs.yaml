name: libs
summary: cuBLASLt epilogues and cuDNN or flash attention
