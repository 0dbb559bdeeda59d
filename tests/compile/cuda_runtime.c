// Stands in for the CUDA runtime's device queries, which cuDNN makes even when it compiles for a described GPU.
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

int cudaGetDevice(int *device) { return *device = 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  memset(properties, 0, sizeof *properties);
  properties->major = atoi(getenv("PRETENDED_COMPUTE_CAPABILITY"));
  properties->multiProcessorCount = 132;
  return 0;
}
