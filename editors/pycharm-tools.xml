<toolSet name="compilefix">
  <tool name="Check" description="List findings without running anything" showInMainMenu="false" showInEditor="true" showInProject="true" showInSearchPopup="false" disabled="false" useConsole="true" showConsoleOnStdOut="true" showConsoleOnStdErr="true" synchronizeAfterRun="true">
    <exec>
      <option name="COMMAND" value="$PyInterpreterDirectory$/compilefix" />
      <option name="PARAMETERS" value="check &quot;$FilePath$&quot; --absolute-paths" />
      <option name="WORKING_DIRECTORY" value="$ProjectFileDir$" />
    </exec>
    <filter>
      <option name="NAME" />
      <option name="DESCRIPTION" />
      <option name="REGEXP" value="$FILE_PATH$:$LINE$:$COLUMN$: .*" />
    </filter>
  </tool>
  <tool name="Repair selection" description="Rewrite and validate the selected lines" showInMainMenu="false" showInEditor="true" showInProject="true" showInSearchPopup="false" disabled="false" useConsole="true" showConsoleOnStdOut="true" showConsoleOnStdErr="true" synchronizeAfterRun="true">
    <exec>
      <option name="COMMAND" value="$PyInterpreterDirectory$/compilefix" />
      <option name="PARAMETERS" value="apply &quot;$FilePath$&quot; --range $SelectionStartLine$-$SelectionEndLine$ --absolute-paths" />
      <option name="WORKING_DIRECTORY" value="$ProjectFileDir$" />
    </exec>
    <filter>
      <option name="NAME" />
      <option name="DESCRIPTION" />
      <option name="REGEXP" value="$FILE_PATH$:$LINE$:$COLUMN$: .*" />
    </filter>
  </tool>
  <tool name="Repair" description="Rewrite and validate the file or folder" showInMainMenu="false" showInEditor="true" showInProject="true" showInSearchPopup="false" disabled="false" useConsole="true" showConsoleOnStdOut="true" showConsoleOnStdErr="true" synchronizeAfterRun="true">
    <exec>
      <option name="COMMAND" value="$PyInterpreterDirectory$/compilefix" />
      <option name="PARAMETERS" value="apply &quot;$FilePath$&quot; --absolute-paths" />
      <option name="WORKING_DIRECTORY" value="$ProjectFileDir$" />
    </exec>
    <filter>
      <option name="NAME" />
      <option name="DESCRIPTION" />
      <option name="REGEXP" value="$FILE_PATH$:$LINE$:$COLUMN$: .*" />
    </filter>
  </tool>
</toolSet>
