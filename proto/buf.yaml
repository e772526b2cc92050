version: v2
breaking:
  # A field may not be renamed either: two fields that swap numbers would look like two renames.
  use:
    - PACKAGE
    - FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED
    - ENUM_VALUE_NO_DELETE_UNLESS_NUMBER_RESERVED
  except:
    - FIELD_NO_DELETE
    - ENUM_VALUE_NO_DELETE
