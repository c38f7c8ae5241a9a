package outer

import _ "layered/inner"
