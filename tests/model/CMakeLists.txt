find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

function(model_test name model)
  add_test(NAME Model.${name}
           COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/check.py ${model})
  set_tests_properties(Model.${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

model_test(AChannelDeliversInOrderWithoutARace channel)
model_test(ADoorbellLosesNoWakeUp doorbell)
model_test(ARevokedZeroCopySendIsNeverUsed revoke)
