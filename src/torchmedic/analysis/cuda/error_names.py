"""Patterns for the CUDA and HIP errors that name their own cause. Any other is only a symptom."""

from __future__ import annotations

OUT_OF_MEMORY = (
    r"(?:CUDA|Cuda|HIP|XPU|NPU|MPS backend) out of memory"
    r"|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
    r"|(?i:(?:cuda|hip)(?: driver| runtime)? (?:error|failure)[ :(\d)']{1,10}out of memory)"
    r"|error=2 : out of memory|Triton Error \[\w{3,4}\]: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Failed to CUDA (?:calloc|malloc)|Invalid buffer size: \d"
    r"|No executable batch size found|CommandBufferCallbackErrorOutOfMemory"
    r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES.{0,300}Free mem : \d{1,2} MB"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at .{0,200}CUDACachingAllocator"
    r"|OutOfMemoryError: Allocation on device|Allocation on device \d{1,3} would exceed"
    r"|modules are dispatched on the CPU or the disk|No available memory for the cache blocks"
    r"|not enough GPU video memory|Out of memory allocating [\d,]+ bytes|OUT_OF_DEVICE_MEMORY"
    r"|CUDA failed with error out of memory"
    r"|Ran out of memory in memory space hbm|RESOURCE_EXHAUSTED: [^\n]{0,200}Attempting to \w+ \d"
)
BUSY = r"CUDA-capable device(?:s are|\(s\) is/are) busy or unavailable|cudaErrorDevicesUnavailable"
BAD_ADDRESS = (
    r"illegal memory access|cudaErrorIllegalAddress|CUDA_ERROR_ILLEGAL_ADDRESS"
    r"|(?:error|Error \[CUDA\]): misaligned address|cudaErrorMisalignedAddress"
    r"|Memory access fault by GPU|HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION"
)
BAD_ECC = r"uncorrectable ECC error\b|cudaErrorECCUncorrectable|CUDA_ERROR_ECC_UNCORRECTABLE"
BAD_NVLINK = r"uncorrectable NVLink error\b|cudaErrorNvlinkUncorrectable"
BAD_PEER_ACCESS = r"Invalid access of peer GPU memory over nvlink or a hardware error"
BAD_ORDINAL = r"invalid device ordinal|CUDA_ERROR_INVALID_DEVICE\b"
NO_GPU = (
    r"No (?:CUDA|HIP) GPUs are available|no (?:CUDA|ROCm)-capable device is detected"
    r"|ProcessGroupNCCL is only supported with GPUs|No supported gpu backend found"
    r"|deserialize object on a CUDA device but|hipErrorNoDevice|cudaErrorNoDevice"
)
NO_KERNEL = (
    r"no kernel image is available|invalid device function|hipErrorNoBinaryForGpu"
    r"|cudaErrorNoKernelImageForDevice|CUDNN_STATUS_(?:NOT_SUPPORTED_)?ARCH_MISMATCH"
    r"|CUBLAS_STATUS_ARCH_MISMATCH"
)

HARDWARE = (BAD_ECC, BAD_NVLINK, BAD_PEER_ACCESS)
SELF_EXPLAINING = (OUT_OF_MEMORY, BUSY, BAD_ADDRESS, *HARDWARE, BAD_ORDINAL, NO_GPU, NO_KERNEL)
