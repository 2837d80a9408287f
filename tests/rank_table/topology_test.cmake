# Runs `shoal topology`. SHOAL is the command, and TABLE is a file to write.
function(expect status output error)
  execute_process(COMMAND ${SHOAL} topology ${TABLE} ${ARGN} RESULT_VARIABLE got_status
                  OUTPUT_VARIABLE got_output ERROR_VARIABLE got_error)
  if(NOT got_status EQUAL status OR NOT got_output STREQUAL output OR NOT got_error MATCHES "${error}")
    message(FATAL_ERROR "Status ${got_status}, with:\n${got_output}${got_error}\nExpected:\n${output}")
  endif()
endfunction()

file(WRITE ${TABLE} [[{"server_list": [
  {"server_id": "127.0.0.2", "host_port": 7000, "device": [{"device_id": 7, "rank_id": 2}]},
  {"server_id": "south", "device": [
    {"device_id": 4, "rank_id": 3}, {"device_id": 3, "rank_id": 1}, {"device_id": 5, "rank_id": 0}]}
]}]])
expect(0 [[{"ranks": [
  {"rank": 0, "host": 1, "device": 5},
  {"rank": 1, "host": 1, "device": 3},
  {"rank": 2, "host": 0, "device": 7},
  {"rank": 3, "host": 1, "device": 4}
]}
]] "^$" --json)
expect(0 "${TABLE}: 4 ranks on 2 hosts

host  server     address    port  ranks  devices
0     127.0.0.2  127.0.0.2  7000  2      7
1     south      -          -     0-1,3  5,3-4

The table has no address for the host of rank 0. Give that server a \"host_ip\", or set MASTER_ADDR.
" "^$")

file(WRITE ${TABLE} [[{"status": "initializing"}]])
expect(2 "" [[table.json, line 1: "status": "initializing" means that the table is not ready]] --json)
