shoal_layer(SOURCES kernels.cpp USES shoal_base hwy::hwy)
