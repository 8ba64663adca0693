/** The body of the dialog that allows a host. */

import React, { useState } from 'react';

import { Alert } from './components';

const OWN_LOOPBACK = /(?:^|[\s/])(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:[\d*-]+)?(?:$|[\s/:])/i;

export function AllowForm(props: {
  name: string;
  isRemote: boolean;
  proposed: string;
  refusal?: string;
  onChange: (text: string) => void;
}): React.JSX.Element {
  const [text, setText] = useState(props.proposed);
  const refusal = text === props.proposed && props.refusal;
  const loopback = OWN_LOOPBACK.exec(text);
  return (
    <div className="jp-Sandbox-dialog">
      <p>
        Code in the sandbox of <strong>{props.name}</strong> can send anything that it can read, your project
        included, to an allowed host.
      </p>
      <input
        className="jp-mod-styled"
        aria-label="Host"
        placeholder="example.org, *.example.org, db.example.org:5432 or @pip"
        defaultValue={props.proposed}
        spellCheck={false}
        autoFocus
        onChange={event => {
          setText(event.target.value);
          props.onChange(event.target.value);
        }}
      />
      {refusal && <Alert tone="denied">{refusal}</Alert>}
      {!refusal && loopback && (
        <Alert tone="warning">
          In a sandbox, that address is the sandbox itself. To reach{' '}
          {props.isRemote ? 'the gateway’s' : 'this'} machine, use{' '}
          <code>host.internal{loopback[1] ?? ':PORT'}</code>, here and in your code.
        </Alert>
      )}
      <p className="jp-Sandbox-quiet">
        “Always” also adds it to {props.isRemote ? 'the gateway’s' : 'your'} sandbox.toml, for every later
        kernel.
      </p>
    </div>
  );
}
