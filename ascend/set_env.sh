# Source this from bash or zsh, wherever the tree lies.
ASCEND_HOME_PATH=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]:-$0}")" >/dev/null && pwd)
export ASCEND_HOME_PATH
export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH"
export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

# The torch_npu stand-in. In an editable install, a file names its folder.
if [ -f "${ASCEND_HOME_PATH%/*}/npu.link" ]; then
  PYTHONPATH="$(cat "${ASCEND_HOME_PATH%/*}/npu.link")${PYTHONPATH:+:$PYTHONPATH}"
else
  PYTHONPATH="${ASCEND_HOME_PATH%/*}/npu${PYTHONPATH:+:$PYTHONPATH}"
fi
export PYTHONPATH
