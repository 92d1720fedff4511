AllCops:
  TargetRubyVersion: 3.1
  NewCops: disable
  SuggestExtensions: false
  Exclude:
    - "**/generated.rb"
Layout/LineLength:
  Max: 100
Metrics:
  Enabled: false
Naming/MethodParameterName:
  AllowedNames: [op, to]
Naming/VariableNumber:
  Enabled: false
Style/StringLiterals:
  EnforcedStyle: double_quotes
Style/StringLiteralsInInterpolation:
  EnforcedStyle: double_quotes
Style/FormatStringToken:
  Enabled: false
