// Included ahead of a production source, this leaves its kernels as they are and launches them one after the other.
// Their `griddepcontrol` instructions do nothing in a launch without the attribute.
#pragma once

#include <cuda_runtime.h>

#define cudaLaunchAttributeProgrammaticStreamSerialization cudaLaunchAttributeIgnore
