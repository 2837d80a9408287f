shoal_layer(SOURCES add.cpp fusions.cpp matmul.cpp matmul_check.cpp onednn.cpp
                    onednn_primitives.cpp product.cpp product_epilogue.cpp tile_multiplier.cpp
            USES shoal_kernels ${CMAKE_DL_LIBS})
