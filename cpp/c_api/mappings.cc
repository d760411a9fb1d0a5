// The C functions behind custom_ops/native/isolation.py.
#include "system/mappings.h"

#include "c_api/status.h"

using MappingList = std::vector<qmoe::FileMapping>;

QMOE_EXPORT MappingList* QmoeMappingListCreate(qmoe::Status* status) {
  return catch_into(status, [] { return new MappingList(qmoe::list_file_mappings()); });
}

QMOE_EXPORT void QmoeMappingListFree(MappingList* mappings) { delete mappings; }

QMOE_EXPORT void QmoeCopyNewMappings(const MappingList* earlier, const char* directory,
                                     qmoe::Status* status) {
  catch_into(status, [&] { qmoe::copy_new_file_mappings(*earlier, directory); });
}
