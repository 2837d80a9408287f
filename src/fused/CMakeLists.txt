shoal_layer(SOURCES add.cpp arguments.cpp fused_op.cpp matmul.cpp onednn.cpp product.cpp
            USES shoal_kernels ${CMAKE_DL_LIBS})
