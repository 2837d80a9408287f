shoal_layer(SOURCES add.cpp fusions.cpp matmul.cpp onednn.cpp product.cpp
            USES shoal_kernels ${CMAKE_DL_LIBS})
