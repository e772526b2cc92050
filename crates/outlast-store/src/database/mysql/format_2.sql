-- From format 1 to format 2. MySQL commits each change to a table by itself, and several nodes may be here at
-- once, so each statement must be harmless to repeat. What changed lies inside the states.
DO 0;
