shoal_layer(SOURCES kernels.cpp quantize.cpp thin_gemm.cpp weighted_sum.cpp
            USES shoal_base hwy::hwy)
# Highway includes each of its files again for every instruction set.
set_source_files_properties(quantize.cpp thin_gemm.cpp weighted_sum.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only some instruction sets can fuse a multiply with an add, which would change the bits.
target_compile_options(shoal_kernels PRIVATE -ffp-contract=off)
# Unoptimised, each of Highway's operations is a call, and tests take minutes.
target_compile_options(shoal_kernels PRIVATE $<$<CONFIG:Debug>:-O1>)

# These checks apply to each of Highway's many temporaries, and would triple the time to compile.
# Accesses outside a buffer are still caught.
if(SHOAL_SANITIZE MATCHES address)
  target_compile_options(
    shoal_kernels PRIVATE -fno-sanitize-address-use-after-scope
                          -fno-sanitize=alignment,null,pointer-overflow,object-size)
endif()
