shoal_layer(SOURCES buffers.cpp layer_norm.cpp loops.cpp mesh_communicator.cpp steps.cpp topk.cpp
            USES shoal_comm shoal_kernels shoal_layout)
# Highway includes the file again for each instruction set. Without fused multiply-adds, replicas
# on different processors get the same bits.
set_source_files_properties(loops.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                 COMPILE_OPTIONS -ffp-contract=off)
if(SHOAL_SANITIZE)
  target_compile_options(shoal_sharded PRIVATE -O0)  # Much quicker to instrument.
endif()
