name: libs
summary: cuBLASLt epilogues and cuDNN attention
